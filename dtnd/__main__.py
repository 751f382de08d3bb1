from dtnd.cli import main

main()
