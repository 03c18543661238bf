"""`surefoot report`: whether a policy is fit for hardware. Start reading at `assessment.py`."""
