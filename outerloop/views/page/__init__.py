"""The HTML report. These modules work out what to show and where; templates/page/ draws it."""
