"""Encrypts receiver URLs and signing secrets with a key derived from `SECRET_KEY`, which the database never holds.

The seal key is not used, because a node that lacks it must still be able to deliver `sealing.behind`.
"""

import base64

from cryptography.fernet import Fernet, InvalidToken
from django.utils.crypto import salted_hmac

from portal.notifications.network import DeliveryError


def encrypt_secret(plaintext: str) -> str:
    return _build_cipher().encrypt(plaintext.encode()).decode()


def decrypt_secret(ciphertext: str) -> str:
    """Return the plaintext. Raise `DeliveryError` if it was encrypted under a different `SECRET_KEY`."""
    try:
        return _build_cipher().decrypt(ciphertext).decode()
    except InvalidToken:
        raise DeliveryError(
            "The subscription was encrypted under a different FIGURE_PORTAL_SECRET_KEY. "
            "Restore that key, or enter the subscription's URL again and rotate its secret."
        ) from None


def _build_cipher() -> Fernet:
    # Stored ciphertexts depend on these exact strings.
    key = salted_hmac("subscriptions", "encryption", algorithm="sha256")
    return Fernet(base64.urlsafe_b64encode(key.digest()))
