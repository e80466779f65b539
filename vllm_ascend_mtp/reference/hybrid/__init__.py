"""The language, drafter and oracle of the demo models that have recurrent layers."""
