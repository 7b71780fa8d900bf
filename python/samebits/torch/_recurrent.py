"""transformers' recurrent layers, which cut a sequence into chunks from its first column, even if that is padding.

Each op in them is invariant, but left padding moves every token to another place in its chunk. No op can tell, so this
is the one place where the block changes a model's code: it wraps functions of transformers' modules while it is open.
"""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch import Tensor

from ._dispatch import Kernel, require_allowed

DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")
# A module with one of these has a chunked scan that is not realigned.
OTHER_SCANS = ("segment_sum", "MiniMaxLightningAttention")
ALLOWED_AS = "chunked_scan"


def from_first_token(rule: Kernel) -> Kernel:
    """Runs each row from its first token. The layer has zeroed the padding, so there the keys and the output are zero."""

    @functools.wraps(rule)
    def run(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
        state = options.pop("initial_state", None)
        starts = key.flatten(2).any(2).byte().argmax(1) if key.numel() else key.new_zeros(0)
        if state is not None and key.numel():
            # Padding decays a state, so it can be skipped only while that is empty.
            starts = starts * ~state.flatten(1).any(1)
        if not starts.any():
            return rule(query, key, value, g=g, beta=beta, initial_state=state, **options)
        outputs, states = [], []
        for row, start in enumerate(starts.tolist()):
            q, k, v, decay, rate = (x[row : row + 1, start:] for x in (query, key, value, g, beta))
            first_state = None if state is None else state[row : row + 1]
            output, last_state = rule(q, k, v, g=decay, beta=rate, initial_state=first_state, **options)
            outputs.append(torch.nn.functional.pad(output, (0, 0, 0, 0, start, 0)))
            states.append(last_state)
        return torch.cat(outputs), None if states[0] is None else torch.cat(states)

    return run


def refusing_left_padding(hide_padding: Kernel) -> Kernel:
    @functools.wraps(hide_padding)
    def run(hidden_states: Tensor, attention_mask: Tensor | None) -> Any:
        if attention_mask is not None and hidden_states.shape[1] > 1 and not attention_mask[:, 0].all():
            require_allowed(ALLOWED_AS, "left padding moves the chunks of this model's recurrent layers")
        return hide_padding(hidden_states, attention_mask)

    return run


def adapt(undo: contextlib.ExitStack) -> None:
    """Wraps the models that are imported, and those that are built before `undo` closes."""
    seen: set[str] = set()
    wrappings = undo.enter_context(contextlib.ExitStack())

    def wrap(name: str) -> None:
        if name in seen or not name.startswith("transformers.models.") or ".modeling_" not in name:
            return
        seen.add(name)
        members = vars(sys.modules[name])
        wrapped = {rule: from_first_token(members[rule]) for rule in DELTA_RULES if rule in members}
        hide_padding = "apply_mask_to_padding_states"
        if hide_padding in members and any(scan in members for scan in OTHER_SCANS):
            wrapped[hide_padding] = refusing_left_padding(members[hide_padding])
        wrappings.callback(members.update, {function: members[function] for function in wrapped})
        members.update(wrapped)

    for name in list(sys.modules):
        wrap(name)
    hooks = torch.nn.modules.module
    undo.enter_context(hooks.register_module_module_registration_hook(lambda parent, *_: wrap(type(parent).__module__)))
