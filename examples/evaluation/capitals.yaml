# A task for lm-evaluation-harness that needs no download. Its path is from the repository's root.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/evaluation/capitals.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: "The capital of {{country}} is"
doc_to_choice: choices
doc_to_target: answer
metric_list:
  - metric: acc
