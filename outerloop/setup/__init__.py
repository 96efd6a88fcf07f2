"""From a login to an unattended lab: find what the site has, prove that it works, and schedule the tick."""
