"""The PEFT method. Importing this package registers it."""

from calinet_peft.tuner.registration import register

register()
