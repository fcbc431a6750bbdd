"""The service under failures and load: python -m benchmarks.service"""
