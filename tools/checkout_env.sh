# Makes a checkout importable without installing it. From its root: `. tools/checkout_env.sh`
for folder in "$PWD"/packages/* "$PWD/kernels"; do
    PYTHONPATH="$folder${PYTHONPATH:+:$PYTHONPATH}"
done
export PYTHONPATH
