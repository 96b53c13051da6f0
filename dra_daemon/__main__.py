from dra_daemon.cli import main

main()
