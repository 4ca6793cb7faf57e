"""`python -m aligner_data` and `torchrun -m aligner_data` are the `aligner-data` command."""

from aligner_data.cli.main import main

if __name__ == "__main__":
    main()
