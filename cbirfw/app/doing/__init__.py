"""The actions on a desk. One that fails raises InputError, and the session then puts the work back."""
