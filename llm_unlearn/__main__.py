from llm_unlearn.cli import main

if __name__ == "__main__":
    main(prog_name="llm-unlearn")
