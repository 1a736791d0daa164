from calinet_peft.cli import main

main()
