"""Admit, dispatch, settle, reconcile. Prices, permissions and host tools."""
