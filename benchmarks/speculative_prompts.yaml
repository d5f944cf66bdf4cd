# A model wrote these texts for benchmarks/speculative.py. None of the four sets is among the training prompts.
editing:
  - |
    Correct the spelling mistakes in this paragraph, and reply with only the corrected paragraph.

    The town libary will be closed for repairs from the first of March until the end of April. During this time,
    borowed books can be returned to the box beside the post office, and no fines will be charged. The reading room
    will move to the community hall, where newspapers and magasines will be available every weekday morning. We
    apologise for the inconvenience and look forward to welcoming you back in the spring.
  - |
    Rename the variable `d` to `totals` in this function, and reply with only the code.

    def sum_by_customer(orders):
        d = {}
        for order in orders:
            if order.status == "cancelled":
                continue
            amount = order.price * order.quantity
            if order.customer not in d:
                d[order.customer] = 0
            d[order.customer] += amount
        return sorted(d.items(), key=lambda item: item[1], reverse=True)
  - |
    Rewrite this email so that the meeting is on Thursday instead of Tuesday. Change nothing else.

    Hello everyone, the planning meeting will take place on Tuesday at ten in the large room on the second floor.
    Please read the budget proposal beforehand and bring your comments on the hiring plan. If you cannot come on
    Tuesday, send your notes to the office by Monday evening so that we can include them. Lunch will be provided
    afterwards, so tell us about any allergies. Thank you, the project office
extraction:
  - |
    Copy out, word for word, every sentence of this report that mentions the bridge.

    The storm reached the valley shortly after midnight. The old stone bridge was closed to all traffic when the river
    rose above the second marker. Several farms lost power until the morning. Engineers inspected the bridge at dawn
    and found a long crack in the northern pier. The school stayed open. The council expects that repairs to the bridge
    will take six weeks and cost about ninety thousand pounds.
  - |
    List the full title and the date of each talk in this programme.

    The conference opens on 3 June 2024 with "Measuring Soil Moisture from Orbit with Cheap Radar Satellites". After a
    day of workshops, "What Forty Years of Bird Counts Say About Hedgerows" follows on 5 June 2024. On 6 June 2024 we
    hear "Restoring Peat Bogs Without Flooding the Neighbours", and the week closes on 7 June 2024 with "A Field Guide
    to Talking with Farmers About Nitrogen".
  - |
    Extract the lines of this log that contain ERROR, exactly as they are.

    09:14:02 INFO server started on port 8080
    09:14:09 ERROR could not connect to the database at db.internal: connection refused after 3 attempts
    09:14:11 INFO retrying in five seconds
    09:14:16 ERROR the payment worker stopped because the queue named invoices does not exist
    09:14:20 WARNING the disk is almost full
    09:14:31 ERROR failed to write the report to /var/reports/daily.csv: no space left on device
chat:
  - Why do the seasons change over the year?
  - I have a job interview tomorrow and I am nervous. What can I do tonight to prepare?
  - What is the difference between a virus and a bacterium?
code:
  - Write a Python function that merges two sorted lists into one sorted list.
  - Write a Python class for a bank account with deposit and withdraw methods.
  - Write a JavaScript function that counts how often each word occurs in a string.

# `--write-prompts` puts every topic into every form.
training:
  - forms:
      - Explain {} in simple terms.
      - What should a beginner know about {}?
      - Write a short paragraph about {}.
      - Give me three interesting facts about {}.
      - Why does {} matter?
      - What are common mistakes or myths about {}?
      - Can you tell me how {} works?
      - What are the advantages and disadvantages of {}?
    topics: [photosynthesis, inflation, the immune system, gravity, climate change, democracy, electricity, evolution,
      the internet, machine learning, the water cycle, volcanic activity, the Roman Empire, sleep, nutrition, recycling,
      solar power, the stock market, memory, jazz, chess, public transport, vaccination, cryptography, plate tectonics,
      the printing press, remote work, meditation, farming, the human heart, air travel, poetry, taxation, DNA,
      the Moon, social media, exercise, language learning, magnetism, the French Revolution, banking, photography]
  - forms:
      - How do I {}?
      - I want to {}. What are the first steps?
      - Give me some tips to {}.
      - My friend is worried and needs to {}. What advice can I give?
    topics: [save money, learn to cook, run a marathon, write a cover letter, study for an exam, grow tomatoes,
      train a puppy, plan a holiday, give a presentation, fix a flat tyre, make new friends, start a business,
      move to a new city, stop procrastinating, bake bread, buy a used car, learn the guitar, apologise well]
  - forms:
      - Write a Python function to {}.
      - Write Python code with comments to {}.
      - How can I {} in JavaScript?
      - Show a short Java method to {}, and explain it.
    topics: [reverse a string, check whether a number is prime, compute a factorial, find the largest number in a list,
      remove duplicates from a list, read a CSV file, implement a stack, do a binary search, print Fibonacci numbers,
      check for a palindrome, flatten a nested list, convert Celsius to Fahrenheit, validate an email address,
      sort a dictionary by value, transpose a matrix, implement a linked list, compute an average, parse a date,
      model a library with books and members, find the greatest common divisor]
