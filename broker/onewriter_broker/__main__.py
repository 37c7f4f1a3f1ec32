from onewriter_broker.cli import main

main()
