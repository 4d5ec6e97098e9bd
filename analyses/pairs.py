"""Varied pairs for two tasks on which GPT-2's circuits are known, in the form that `interp.circuit` reads."""

import numpy as np
import pandas as pd

from interp import HookedModel

NAMES = (
    "Mary John Alice David Sarah Peter Anna James Laura Paul Kate Tom Emma Mark Rachel Daniel Lisa Steve Julia Kevin "
    "Amy Brian Susan Eric Helen Jason Rose Adam Grace Ryan"
).split()
PLACES = "store garden school office station hospital restaurant house park market".split()
THINGS = "ring drink book snack letter ticket basketball computer key gift".split()
SENTENCES = (
    "When {first} and {second} went to the {place}, {subject} gave a {thing} to",
    "After {first} and {second} arrived at the {place}, {subject} handed a {thing} to",
    "While {first} and {second} were working at the {place}, {subject} passed a {thing} to",
    "Then, {first} and {second} had a long day at the {place}. {subject} offered a {thing} to",
    "Friends {first} and {second} found a {thing} at the {place}. {subject} gave it to",
    "The {place} that {first} and {second} visited sold a {thing}. {subject} gave it to",
    "Then, {first} and {second} went to the {place}. {subject} gave a {thing} to",
    "After the lunch, {first} and {second} walked to the {place}. {subject} lent a {thing} to",
    "When {first} and {second} got a {thing} at the {place}, {subject} decided to give it to",
    "As {first} and {second} left the {place}, {subject} threw a {thing} to",
    "Yesterday {first} and {second} met at the {place}, and {subject} showed a {thing} to",
    "Then, {first} and {second} had an argument, and afterwards {subject} said to",
    "Because {first} and {second} were late for the {place}, {subject} sent a {thing} to",
    "While {first} and {second} were driving to the {place}, {subject} gave a {thing} to",
    "Once {first} and {second} had reached the {place}, {subject} wanted to sell a {thing} to",
)
EVENTS = "war drought reign voyage trial famine siege marriage journey expedition rebellion dynasty".split()


def indirect_objects(count: int, seed: int = 0) -> pd.DataFrame:
    """Draw pairs for the indirect-object task of Wang et al. (arXiv 2211.00593).

    As in MIB, the donor repeats the other name, and so swaps the answer.
    """
    rng = np.random.default_rng(seed)
    rows = []
    for number in range(count):
        receiver, subject = rng.choice(NAMES, 2, replace=False)
        first, second = (receiver, subject) if number % 2 else (subject, receiver)
        words = {"first": first, "second": second, "place": rng.choice(PLACES), "thing": rng.choice(THINGS)}
        sentence = str(rng.choice(SENTENCES))
        prompt = sentence.format(subject=subject, **words)
        donor = sentence.format(subject=receiver, **words)
        rows.append({"prompt": prompt, "donor": donor, "correct": f" {receiver}", "wrong": f" {subject}"})
    return pd.DataFrame(rows)


def greater_than(model: HookedModel, count: int, seed: int = 0) -> pd.DataFrame:
    """Draw pairs for the greater-than task of Hanna et al. (arXiv 2305.00586).

    Every later year is correct, and the donor starts in the year 01.
    """
    rng = np.random.default_rng(seed)
    years = [f"{year:02}" for year in range(100)]
    rows = []
    while len(rows) < count:
        event = rng.choice(EVENTS)
        century = rng.integers(11, 18)
        year = rng.integers(2, 99)
        prompt = f"The {event} lasted from the year {century}{years[year]} to the year {century}"
        donor = f"The {event} lasted from the year {century}01 to the year {century}"
        if all(model.to_str_tokens(text)[6] == f" {century}" for text in (prompt, donor)):  # some years are one token
            rows.append({"prompt": prompt, "donor": donor, "correct": years[year + 1 :], "wrong": years[: year + 1]})
    return pd.DataFrame(rows)
