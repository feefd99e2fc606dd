"""The routes. They stay thin: the rules are in `secateur.store`."""
