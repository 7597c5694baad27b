import os
import subprocess
import sys
from pathlib import Path

USE = """
import sys, ferrule
print(ferrule.__file__, len(ferrule.LLM(sys.argv[1]).generate("a", max_tokens=3, ignore_eos=True).tokens))
print(*{"torch", "transformers", "matplotlib"} & set(sys.modules))
"""


def test_the_wheel_runs_outside_the_checkout_and_needs_no_torch(small_model, tmp_path):
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path, Path(__file__).parents[1]]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    assert (tmp_path / "ferrule" / "py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", USE, small_model], cwd=tmp_path, env=environment, text=True
    )
    assert printed.split() == [str(tmp_path / "ferrule" / "__init__.py"), "3"]
