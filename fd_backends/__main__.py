from fd_backends.cli import main

main()
