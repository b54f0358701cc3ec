"""Writes the survey's models as programs for `stitch bench`, in FOLDER/tuning and FOLDER/held_out.

python benchmarks/survey/write_programs.py FOLDER
"""

import re
import shutil
import sys
from pathlib import Path

from library_models import HELD_OUT, TUNING

HERE = Path(__file__).parent


def main(folder: Path) -> None:
    program = (HERE / "program.py").read_text("utf-8")
    for part, cases in (("tuning", TUNING), ("held_out", HELD_OUT)):
        (folder / part).mkdir(parents=True, exist_ok=True)
        shutil.copy(HERE / "library_models.py", folder / part)
        for name in cases:
            text = re.sub(r"^name = .*", f'name = "{name}"', program, flags=re.MULTILINE)
            (folder / part / f"{name}.py").write_text(text, "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
