from surefoot.train.launch import check_config  # noqa: F401
