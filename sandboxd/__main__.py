from sandboxd.cli.main import main

main()
