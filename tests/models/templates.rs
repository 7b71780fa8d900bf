//! Chat templates, as transformers renders them.

use std::fs;

use samebits::text::{Chat, Framing, Prompt, Tokenizer};
use serde_json::{Value, json};

use crate::support::{copy_of, open, patch};

/// The tiny Llama's tokenizer with this as the `chat_template` of its tokenizer_config.json.
fn with_template(template: impl Into<Value>) -> Tokenizer {
    let model = copy_of("llama");
    fs::remove_file(model.path().join("chat_template.jinja")).unwrap();
    patch(&model, "tokenizer_config.json", json!({"chat_template": template.into()}));
    Tokenizer::load(&open(model.path()).unwrap()).unwrap()
}

fn render(template: &str, arguments: Value) -> samebits::Result<String> {
    with_template(template)
        .render(&Chat { arguments: serde_json::from_value(arguments).unwrap(), ..Chat::user("<Hi>") })
}

#[test]
fn templates_render_as_in_python() {
    let arguments = json!({"x": {"z": [1, 1e-7, 2.0, null, true], "a": "<é>\n", "e": {}}, "enable_thinking": false});
    let cases = [
        ("{{ messages[0].content.strip('<').upper() }}{{ eos_token }}", "HI><|im_end|>"),
        ("  {% if add_generation_prompt %}\na\n  {% endif %}\nb", "a\nb"),
        ("{{ enable_thinking is false }} {{ tools is none }} {{ tools is iterable }}", "True True False"),
        ("{{ x | tojson }}", r#"{"z": [1, 1e-07, 2.0, null, true], "a": "<é>\n", "e": {}}"#),
        ("{{ x.a | tojson(ensure_ascii=true) }} {{ x.z[1] | string }}", r#""<\u00e9>\n" 1e-07"#),
        ("{{ {'b': [1], 'a': []} | tojson(indent=1, sort_keys=true) }}", "{\n \"a\": [],\n \"b\": [\n  1\n ]\n}"),
        ("{{ [1, {'a': 2}] | tojson(separators=(',', ':')) }}", r#"[1,{"a":2}]"#),
        ("{{ strftime_now('%A %d %b %Y, %-d %B %y') }}", "Friday 26 Jul 2024, 26 July 24"),
    ];
    for (template, expected) in cases {
        assert_eq!(render(template, arguments.clone()).unwrap(), expected);
    }
}

#[test]
fn the_date_is_the_conversations_own() {
    let tokenizer = with_template("{{ strftime_now('%a %Y-%m-%d') }}");
    let on = |date: &str| tokenizer.render(&Chat { date: date.into(), ..Chat::user("Hi") });
    assert_eq!(on("2000-02-29").unwrap(), "Tue 2000-02-29");
    assert!(on("2100-02-29").unwrap_err().to_string().starts_with("date must be"));
}

#[test]
fn the_default_of_several_named_templates_is_used() {
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
    assert_eq!(with_template(named).render(&Chat::user("Hi")).unwrap(), "plain");
}

#[test]
fn a_template_that_would_exhaust_time_or_memory_is_stopped() {
    let doubling = |step: &str, end: &str| {
        format!("{{% set n = namespace(x='x') %}}{{% for i in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}{end}")
    };
    let templates = [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}".into(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".into(),
        "{% for i in range(9999) %}{{ 'x' * 9999999 }}{% endfor %}".into(),
        doubling("n.x ~ n.x", ""),
        doubling("[n.x, n.x]", "{{ n.x | tojson }}"),
        doubling("[n.x, n.x]", "{{ n.x | string }}"),
        doubling("[n.x, n.x]", "{{ n.x }}"),
    ];
    for template in templates {
        assert!(render(&template, json!({})).unwrap_err().to_string().starts_with("the chat template"), "{template}");
    }
}

#[test]
fn a_templates_own_error_and_a_bad_message_are_named() {
    assert!(
        render("{{ raise_exception('No system role') }}", json!({}))
            .unwrap_err()
            .to_string()
            .contains("No system role")
    );
    let tokenizer = with_template("{{ messages[0].content }}");
    let of = |message: Value| tokenizer.render(&Chat::new(vec![message])).unwrap_or_else(|error| error.to_string());
    assert_eq!(of(json!({"role": "user", "content": [{"type": "text", "text": "a"}, {"text": "b"}]})), "a\nb");
    assert_eq!(of(json!({"role": "user", "content": [{"type": "image_url"}]})), "message 1 has a part that isn't text");
    assert_eq!(of(json!({"role": "user"})), "message 1 needs text as its content");
    assert_eq!(of(json!("Hi")), "message 1 has no role");
}

#[test]
fn a_model_without_a_usable_template_still_continues_text() {
    assert_eq!(with_template("{% broken").encode("a").unwrap().len(), 1);
    let tokenizer = with_template(Value::Null);
    assert_eq!(Framing::default().text("Hi", &tokenizer).unwrap(), Prompt::Text("Hi".into()));
    let with_system = Framing { system: Some("Be brief".into()), ..Framing::default() }.text("Hi", &tokenizer).unwrap();
    assert!(tokenizer.encode_prompt(&with_system).unwrap_err().to_string().contains("no chat template"));
}
