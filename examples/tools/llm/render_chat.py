"""Render chats for chat_template.cpp, with the settings that Transformers gives Jinja.

Reads {"template", "tokens", "system", "prompts"} from standard input, and prints {"prompts"} or {"error"}.
"""

import json
import resource
import sys
from datetime import datetime
from typing import Any, NoReturn

MAX_SECONDS = 10
MAX_MEMORY = 4 << 30
MAX_ADDED_CHARACTERS = 1 << 20


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def render(source: str, tokens: dict[str, str | None], system: str | None, prompts: list[str]) -> list[str]:
    import jinja2.ext
    import jinja2.sandbox

    if tuple(map(int, jinja2.__version__.split(".")[:3])) < (3, 1, 6):
        raise ImportError("a template can escape the sandbox of an older one")

    class Generation(jinja2.ext.Extension):  # type: ignore[misc, unused-ignore]
        """{% generation %} marks the answers for training, and changes no text."""

        tags = {"generation"}

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": datetime.now().strftime}

    # Where the files are silent on these, Transformers takes them from a tokenizer class, which is not known here.
    known: dict[str, Any] = {
        name: jinja2.StrictUndefined(f"tokenizer_config.json does not state its {name}")
        for name in ("bos_token", "eos_token", "unk_token")
        if name not in tokens
    }
    known |= {name: token for name, token in tokens.items() if token is not None}
    known |= {"tools": None, "documents": None, "add_generation_prompt": True}
    template = sandbox.from_string(source)
    opening = [] if system is None else [{"role": "system", "content": system}]
    rendered = [template.render(known, messages=[*opening, {"role": "user", "content": each}]) for each in prompts]
    for given, made in zip(prompts, rendered, strict=True):
        if len(made) > 4 * (len(system or "") + len(given)) + MAX_ADDED_CHARACTERS:
            refuse(f"it makes a prompt of {len(made):,} characters")
    return rendered


def limit(kind: int, wanted: int) -> None:
    current, _ = resource.getrlimit(kind)
    if current == resource.RLIM_INFINITY or current > wanted:
        resource.setrlimit(kind, (wanted, wanted))


def main() -> None:
    request = json.load(sys.stdin.buffer)
    limit(resource.RLIMIT_CPU, MAX_SECONDS)
    limit(resource.RLIMIT_AS, MAX_MEMORY)
    try:
        prompts = render(request["template"], request["tokens"], request["system"], request["prompts"])
        reply = json.dumps({"prompts": prompts}, ensure_ascii=False).encode()
    except ImportError as error:
        reply = json.dumps({"error": f"{sys.executable} needs jinja2 3.1.6 or later ({error})"}).encode()
    except Exception as error:  # a template can raise anything
        reply = json.dumps({"error": str(error) or type(error).__name__}).encode()
    sys.stdout.buffer.write(reply)


if __name__ == "__main__":
    main()
