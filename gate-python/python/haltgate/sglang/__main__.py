"""`python -m haltgate.sglang`."""

import sys

from haltgate._errors import HaltgateError


def main() -> None:
    try:
        from haltgate.sglang._internals.launch import launch

        launch(sys.argv[1:])
    except HaltgateError as error:
        sys.exit(f"Haltgate: {error}")


if __name__ == "__main__":
    main()
