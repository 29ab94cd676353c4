"""`report`: what happened in a run, as one page.

`saves` lists the checkpoints, and `survey` reads each into a `distribution` for every tensor.
`highlights` picks what to lead with, and `curves` the metrics. `page` joins all that with
page.html, page.css and page.js, which draws it.
"""
