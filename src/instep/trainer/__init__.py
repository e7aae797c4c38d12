"""The trainer: it joins the parts below it, and knows no launcher and no transport."""
