"""The command line: arguments in, report out."""

# 128 + SIGINT, by shell convention.
INTERRUPTED_EXIT_CODE = 130


def main() -> None:
    # All imports are inside the try block, so that Ctrl-C during start-up prints no traceback.
    try:
        from whydiff.cli.signals import exit_on_signals

        with exit_on_signals():
            from whydiff.cli.commands import app

            app(prog_name="whydiff")
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED_EXIT_CODE) from None
    except Exception as error:
        from whydiff.cli.commands import exit_with_error

        exit_with_error(error)
