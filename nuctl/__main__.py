from nuctl.cli import main

main()
