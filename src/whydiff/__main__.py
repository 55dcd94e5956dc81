try:
    from whydiff.cli import main
except KeyboardInterrupt:
    raise SystemExit(130) from None  # 128 + SIGINT

main()
