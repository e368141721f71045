"""Talk to a language model, a line at a time. Ctrl-D ends it.

python examples/chat.py [MODEL]    # a hub id, a folder or a GGUF file
"""

import sys

from baregpu.models import LanguageModel

model = LanguageModel.from_pretrained(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
print(f"Ready on {model.device}. Type a message.", file=sys.stderr)

messages = []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    answer = ""
    # Earlier turns are still in the model's cache, so only the new message is computed.
    for piece in model.stream(messages):
        print(piece, end="", flush=True)
        answer += piece
    print()
    messages.append({"role": "assistant", "content": answer})
