"""Runs a command, and lists the source modules in which none of its Python processes called a function.

    python tests/support/reach.py make test

A module without functions need only be imported. coverage.py writes its data when a process exits, and the tests kill
many of theirs. So here each process loads copies of the modules whose first call leaves a marker file at once.
"""

import os
import sys

# Every interpreter runs this file as it starts, so the imports that only `main` needs are in the functions.
FOLDER_VARIABLE = "TUNE_REACH_FOLDER"
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

_AT_THE_TOP = "__markers__ = []"
_IN_EACH_FUNCTION = "while __markers__: open(__markers__.pop(), 'w').close()"
_ONCE_IMPORTED = "__markers__.append({marker!r})"


def _entry(folder, source, suffix):
    return os.path.join(folder, os.path.relpath(os.path.realpath(source), ROOT).replace(os.sep, "-") + suffix)


def watch(folder):
    """Makes this process load the instrumented copies in `folder`."""
    import marshal
    from importlib.machinery import SourceFileLoader

    get_code = SourceFileLoader.get_code

    def get_instrumented_code(loader, name):
        if not name.startswith("tune."):
            return get_code(loader, name)
        copy = _entry(folder, loader.path, ".code")
        if not os.path.exists(copy):
            return get_code(loader, name)
        with open(copy, "rb") as file:
            return marshal.load(file)

    SourceFileLoader.get_code = get_instrumented_code
    # No loader sees a file that is run as a script.
    script = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    if script.endswith(".py") and os.path.exists(_entry(folder, script, ".code")):
        open(_entry(folder, script, ".reached"), "w").close()


def _instrumented(source, marker):
    import ast

    def statement(text, line):
        return ast.increment_lineno(ast.parse(text).body[0], line - 1)

    def start_of_code(node):
        """What must come first is a docstring, and then `from __future__`."""
        is_future = [getattr(each, "module", None) == "__future__" for each in node.body]
        return (ast.get_docstring(node) is not None) + sum(is_future)

    def has_a_body(function):
        """A protocol's methods have none."""
        return [ast.unparse(each) for each in function.body[start_of_code(function) :]] not in ([], ["..."])

    tree = ast.parse(source.read_text())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    functions = [node for node in functions if has_a_body(node)]
    for function in functions:
        function.body.insert(start_of_code(function), statement(_IN_EACH_FUNCTION, function.lineno))
    tree.body.insert(start_of_code(tree), statement(_AT_THE_TOP, 1))

    # Calls that the module makes to itself while it is imported do not count. Those of a main program do.
    end = len(tree.body)
    if ast.unparse(tree.body[-1]).startswith("if __name__ == '__main__'"):
        end -= 1
    tree.body.insert(end, statement(_ONCE_IMPORTED.format(marker=marker), 1))
    if not functions:
        tree.body.append(statement(_IN_EACH_FUNCTION, 1))
    return compile(tree, str(source), "exec")


def main(command):
    import marshal
    import subprocess
    import sysconfig
    import tempfile
    from pathlib import Path

    root = Path(ROOT)
    sources = [
        root / "cli.py",
        *(file for part in ("engine", "kernels", "tuner") for file in (root / part).rglob("*.py")),
    ]
    # A .pth file reaches even the interpreters that are given another PYTHONPATH, or -I.
    hook = Path(sysconfig.get_path("purelib"), "tune_reach.pth")
    own_file = os.path.realpath(__file__)
    start_watching = f"exec(open({own_file!r}).read(), dict(__name__='__watch__', __file__={own_file!r}))"
    with tempfile.TemporaryDirectory() as folder:
        for source in sources:
            code = _instrumented(source, _entry(folder, source, ".reached"))
            Path(_entry(folder, source, ".code")).write_bytes(marshal.dumps(code))
        hook.write_text(f"import os; {FOLDER_VARIABLE!r} in os.environ and {start_watching}\n")
        try:
            exit_code = subprocess.run(command, env=os.environ | {FOLDER_VARIABLE: folder}).returncode
        finally:
            hook.unlink()
        missed = sorted(source for source in sources if not os.path.exists(_entry(folder, source, ".reached")))
    for source in missed:
        print(f"not reached: {source.relative_to(root)}")
    print(f"{len(sources) - len(missed)} of {len(sources)} modules were reached")
    return exit_code or int(bool(missed))


if __name__ == "__watch__":
    watch(os.environ[FOLDER_VARIABLE])
elif __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
