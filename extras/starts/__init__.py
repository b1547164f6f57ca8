"""A start from another run or from a published model: --init, --resume-from, --pretrained."""
