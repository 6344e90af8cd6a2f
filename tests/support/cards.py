"""Loading a saved model the way that its model card says."""

import re


def run_code_of_card(folder):
    """Returns the names that the code defines, such as `model` and `tokenizer`."""
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace('name = "."', f"name = {str(folder)!r}"), names)
    return names
