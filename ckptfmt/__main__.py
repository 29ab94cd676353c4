from ckptfmt._cli.main import main

main(prog_name="ckptfmt")
