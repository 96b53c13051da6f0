"""Write the bash, fish and zsh completion scripts below a share folder."""

import sys
from pathlib import Path

from click.shell_completion import BashComplete, FishComplete, ZshComplete

from dra_daemon.cli import dra


def main(share: Path) -> None:
    # Debian's zsh looks in different folders for packages and for local software.
    zsh_folder = "site-functions" if share.parent.name == "local" else "vendor-completions"
    for shell, name in (
        (BashComplete, "bash-completion/completions/dra"),
        (FishComplete, "fish/vendor_completions.d/dra.fish"),
        (ZshComplete, f"zsh/{zsh_folder}/_dra"),
    ):
        (share / name).parent.mkdir(parents=True, exist_ok=True)
        (share / name).write_text(shell(dra, {}, "dra", "_DRA_COMPLETE").source())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
