"""Openings from which a model writes its own prompts, over a spread of tasks and topics."""

from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class Task:
    """A user's turn: the opening, then up to `written` tokens by the model, then the closing."""

    opening: str
    written: int = 0
    closing: str = ""


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


WORDS = {
    "topic": _listed(
        """volcanoes, the immune system, black holes, photosynthesis, ocean currents, genetics,
        electricity, chemical reactions, climate change, bird migration, vaccines, quantum physics,
        evolution, the human brain, earthquakes, solar power, space travel, nutrition, sleep,
        mental health, a hospital, ancient Rome, the Cold War, medieval trade, ancient Egypt,
        the French Revolution, the First World War, the printing press, Chinese dynasties,
        the American Civil War, an election, the Supreme Court, human rights, taxes, immigration,
        a police investigation, a court case, inflation, the stock market, a small business,
        marketing, a job interview, saving money, remote work, international trade, banking,
        football, basketball, tennis, the Olympic Games, cricket, chess, video games, hiking,
        jazz, a pop song, a rock band, opera, a television series, a famous actor, a new film,
        painting, architecture, photography, poetry, a classic novel, Greek myths, fashion,
        philosophy, ethics, religion, psychology, learning a language, schools, university,
        friendship, raising children, a wedding, dogs, gardening, baking, Italian food, coffee,
        home repairs, cars, railways, airlines, farming, city planning, a storm, national parks,
        Japan, India, Brazil, Canada, Australia, London, New York, Africa, rivers, islands,
        artificial intelligence, the internet, smartphones, social media, data privacy, robots,
        databases, statistics, customer service, project management, a royal family, the army"""
    ),
    "piece": _listed(
        """a short story, a poem, an email, a formal letter, a blog post, an essay, a speech,
        a review, a dialogue, an advertisement, a news report, an outline, a lesson plan,
        a list of tips, a headline and a first paragraph, a vivid description, a quiz"""
    ),
    "role": _listed(
        """a doctor, a teacher, a detective, a travel guide, an engineer, a chef, a lawyer,
        a ship's captain, a historian, a coach, a comedian, a scientist, an old wizard"""
    ),
    "ask": _listed(
        """What is, What are, What was, Who was, Who is, Who wrote, Who won, When did, When was,
        Where is, Where did, Why do, Why is, How does, How do I, How many, How can, Which, Is it,
        Can you explain, Should I, What would happen if, What is the difference between"""
    ),
    "order": _listed(
        """Explain, Describe, Compare, List, Discuss, Suggest, Give me, Help me, Tell me about,
        Analyze, Create, Design, Evaluate, Imagine, Please provide, I need, I am trying to"""
    ),
    "name": _listed(
        """Anna, Ben, Carlos, Dana, Emily, Farid, Grace, Henry, Ivy, Jack, Kim, Lucy, Mark, Nina,
        Omar, Paul, Rosa, Sam, Tom, A farmer, A shop, A school, A baker, A company, A driver"""
    ),
    "does": _listed("has, buys, sells, earns, needs, saves, makes, spends, reads, travels, pays"),
    "maths": _listed(
        """Solve the equation, Find the area of, What is the probability that, Simplify,
        Find the derivative of, Calculate the average of, Prove that, Find all integers,
        A triangle has, What is the remainder when, Here is a logic puzzle. Three"""
    ),
    "code": _listed("Python, Python, Python, JavaScript, C++, Java, SQL, Bash, Rust, HTML"),
    "job": _listed(
        """sorts, finds, counts, checks whether, returns, reads, merges, converts, removes,
        computes, parses, prints, reverses, searches"""
    ),
    "language": _listed("French, German, Spanish, Italian, Portuguese, Chinese"),
    "foreign": _listed(
        """German: Die Regierung, German: Am Montag hat, German: Wir haben, German: Der,
        French: Le gouvernement, French: Il y a, Spanish: La ciudad, Spanish: El año pasado,
        Italian: Il giorno"""
    ),
    "lead": _listed(
        """The, A, In, On Monday, Last year, Officials, Researchers, When, After, It, Two, Police,
        According to, For many years, Mr., She"""
    ),
}

# Each with its weight in the mix.
TASKS = (
    (8, Task("I have a question about {topic}. {ask}", 40)),
    (8, Task("{ask}", 24)),
    (6, Task("{order}", 56)),
    (5, Task("My subject is {topic}. {order}", 48)),
    (7, Task("Write {piece} about {topic}", 32)),
    (3, Task("Pretend that you are {role}, and talk to me about {topic}.", 32)),
    (8, Task("{name} {does} {number}", 64)),
    (3, Task("Here is a word problem. {name} {does}", 64, " Solve it step by step.")),
    (3, Task("{maths}", 48)),
    (5, Task("Write a {code} function that {job}", 40)),
    (1, Task("Explain this code and find any bugs.\n\n```python\ndef", 96, "\n```")),
    (4, Task("Summarize this news story about {topic}.\n\n{lead}", 256)),
    (2, Task("An article on {topic}:\n\n{lead}", 192, "\n\nGive a short summary of it.")),
    (3, Task("From an encyclopedia, on {topic}:\n{lead}", 160, "\nWhat does it say of {topic}?")),
    (2, Task("Answer from this text on {topic}.\n{lead}", 128, "\nWho or what is it about?")),
    (1, Task("List the names, dates and numbers in this report on {topic} as JSON.\n{lead}", 96)),
    (2, Task("Rewrite this paragraph on {topic} in a better style.\n\n{lead}", 72)),
    (2, Task("Translate this sentence about {topic} into {language}: {lead}", 32)),
    (3, Task("Give the English translation of this text in {foreign}", 36)),
)


def draw_task(rng: Random) -> Task:
    weights, tasks = zip(*TASKS, strict=True)
    (task,) = rng.choices(tasks, weights)
    words = {kind: rng.choice(choices) for kind, choices in WORDS.items()}
    words["number"] = str(rng.randint(2, rng.choice((12, 60, 500))))
    return Task(task.opening.format_map(words), task.written, task.closing.format_map(words))
