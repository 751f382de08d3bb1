"""Mobility models and the contacts that they produce.

The entry point is `contacts.generate_contacts`.
"""
