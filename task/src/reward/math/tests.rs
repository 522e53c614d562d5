use stagger_common::random::Seed;

use super::is_right;

/// Each line is a completion, `<>`, and the reference.
fn check(cases: &str, verdict: bool) {
    let cases = cases.lines().filter_map(|line| line.split_once("<>"));
    let wrong: Vec<_> = cases
        .filter(|(text, answer)| is_right(&text.trim().replace('¶', "\n"), &answer.replace('¶', "\n")) != verdict)
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn right_answers_pass_however_they_are_written() {
    let cases = r"
        #### 1,250 <> 1250
        so \boxed{1250.0} it is, from 3 parts <> Add 1000 and 250.¶#### 1,250
        Final answer: **1250**. I hope that this helps! <> 1250
        **Final Answer:**¶The cost of 5 boxes is $1,250. <> 1250
        \boxed{12} was a slip. Final answer: 21 <> 21
        <think>2 or 3</think><answer> 4 </answer> 5 <> 4
        The answer is 12. A dozen is 3 times 4. <> 12
        #### 1,250¶The final answer is given above. <> 1250
        #### 1,250¶¶#### Explanation¶It follows. <> 1250
        #### 1,250 (I am sure) <> 1250
        #### 1,250 - done <> 1250
        The answer is 18, because 9 * 2 = 18. <> 18
        The answer is negative 5, not 5. <> -5
        Final answer:¶- 5 <> 5
        It is 5 and a half. <> 5.5
        \boxed{5 \text{ kilometres}} <> 5 km
        \boxed{x >= 5} <> x \geq 5
        37+48=85 <> 85
        He pays 3 * 4 = $<<3*4=12>>12 a day <> 12
        #### Step 2: add¶So there are 7. <> 7
        It falls to -$3.50. <> -3.5
        #### 18 dollars¶Next question 2 <> 18
        That makes 12 500 (about a week's worth). <> 12500
        It is worth $2.5 million. <> 2500000
        about 40km <> 40
        The area is 12 meters squared. <> 12
        \boxed{12 \text{ cm squared}} <> 12
        The answer is $\pi$ units squared. <> \pi
        She has 3 quarters. <> 3
        There are 20 fifth graders. <> 20
        答案是17。 <> 17
        答案是－１．５。 <> -1.5
        \boxed{1\frac{1}{2}} <> 1.5
        It takes 2 1/4 hours. <> 9/4
        $\boxed{-\dfrac12}$ <> -.5
        \boxed{3.1 \times 10^{-4}} <> 3.1e-4
        \boxed{25\%} <> 25
        25 percent <> 0.25
        \boxed{12 \text{ cm}^2} <> 12
        \boxed{45} <> 45^\circ
        \boxed{21,\!000} <> 21000
        so $y = 4$. <> 4
        \boxed{4} <> y=4
        \boxed{\frac{1}{\sqrt{2}}} <> \frac{\sqrt2}{2}
        \boxed{\sqrt{48}} <> 4\sqrt{3}
        \boxed{x^2 - 1} <> (x-1)(x+1)
        \boxed{2i + 3} <> 3+2i
        \boxed{2x - y + 1 = 0} <> y = 2x + 1
        \boxed{\left(0.5, \pi\right)} <> (\frac12,\pi)
        \boxed{(3, \infty) \cup [0,1]} <> [0, 1] \cup (3,\infty)
        $\boxed{7}$ and $\boxed{3}$ <> 3, 7
        \boxed{2-\sqrt3, 2+\sqrt3} <> 2 \pm \sqrt{3}
        \boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}} <> \begin{pmatrix} 1/2 \\ 2 \end{pmatrix}
        \boxed{101_{2}} <> 101_2
        \boxed{4x - 2y + 2 = 0} <> y = 2x + 1
        \boxed{\frac{x^2}{4} + y^2 = 1} <> x^2 + 4y^2 = 4
        \boxed{12 \text{ square metres}} <> 12 \text{ m}^2
        \boxed{60 \text{ mph}} <> 60 \text{ miles per hour}
        \boxed{3 \text{ feet}} <> 3 ft
        It is 12 meters squared. <> 12 m^2
        It takes 3 hours in all. <> 3 \text{ hr}
        \boxed{\$5} <> 5 \text{ dollars}
        \boxed{2 < x} <> x > 2
        \boxed{-1 \leqslant x < 3} <> [-1, 3)
        \boxed{(-\infty, 2]} <> x \le 2
        \boxed{x \in \mathbb{R}} <> (-\infty, \infty)
        \boxed{\text{infinity}} <> \infty
        \boxed{\varnothing} <> \emptyset
        \boxed{0.1\overline{6}} <> 1/6
        \boxed{{1 \over 2}} <> 0.5
        \boxed{1½} <> 1.5
        \boxed{10} <> \binom{5}{2}
        \boxed{120} <> 5!
        \boxed{-2} <> \sqrt[3]{-8}
        \boxed{x**2} <> x^2
        \boxed{4.0+-2.0i} <> 4 - 2i
        \boxed{y - -5} <> y + 5
        \boxed{y * -2} <> -2y
        \boxed{3/-4} <> -0.75
        \boxed{\log_{2}(3) + \exp(2)} <> e^2 + \log_2 3
        \boxed{\mu + (\sin x)^2} <> \sin^2 x + \mu
        \boxed{x^2} <> f(x) = x^2
        \boxed{\left(\begin{array}{c} 1 \\ 2 \end{array}\right)} <> \begin{pmatrix} 1 \\ 2 \end{pmatrix}
        The area is 12 cm². <> 12 cm²
        The answer is 12 cm$^2$. <> 12 \text{ cm}^2
        The volume is 8 ft³. <> 8 \text{ cubic feet}
        It goes at 5 km/h. <> 5 \text{ kmph}
        \boxed{x < 3 \text{ and } 1 < x} <> x > 1 \text{ and } x < 3
        \boxed{x < 1 \text{ or } x > 2} <> (-\infty, 1) \cup (2, \infty)
        The answer is North. <> \text{north}
        \boxed{B} <> \text{(B)}";
    check(cases, true);
    assert!(is_right(&format!("#### 1,250\n{}", "and so on ".repeat(50)), "1250"));
    let working = String::from_iter((0..=90).map(|done| format!("2*{:02}+{:03}=", 90 - done, 2 * done)));
    assert!(is_right(&format!("{working}180"), "180") && !is_right(&format!("{working}182"), "180"));
    assert!(!is_right(&String::from_iter((0..=180).map(|guess| format!(", x={guess}"))), "180"));
}

#[test]
fn near_misses_fail() {
    let cases = r"
        12500 <> 1250
        -1250 <> 1250
        7 <> 3 and 7
        #### 3 or 7 <> 7
        It is 3 or 7. <> 7
        \boxed{3} or \boxed{7} <> 7
        \boxed{1,2,3} <> 2
        \boxed{1,1} <> 1, 2
        1/10000000 <> 1/20000000
        0.3333 <> 1/3
        \boxed{9^{9^{9^9}}} <> 9
        1/0 <> 1
        \boxed{0/0} <> 0
        #### Step 2: add¶So there are 7. <> 2
        \boxed{37+48} <> 85
        It is 90 - 5 <> 5
        It is 2\sqrt{3} <> 3
        \boxed{2*3} <> 23
        \boxed{1 2} <> 12
        \boxed{5x} <> 5
        \boxed{5!} <> 5
        \boxed{x > 5} <> 5
        5 million <> 5
        \boxed{5 \text{ thirds}} <> 5
        The answer is 7 tenths. <> 7
        #### 5 squared <> 5
        It is 5 factorial <> 5
        5 Trillion <> 5
        \boxed{5 \text{ hundred}} <> 5
        \boxed{x >= 5} <> 5
        \boxed{x != 5} <> 5
        #### - 5 <> 5
        The answer is minus 5 <> 5
        The answer is not 5 <> 5
        #### less than 5 <> 5
        \boxed{2} <> 2 xy
        \boxed{2 ac} <> 2 ab
        \boxed{5 km} <> 5 kg
        \boxed{5 mm} <> 5 m
        \boxed{5 meters} <> 5 miles
        \boxed{3 \pmod 7} <> 3 \pmod 5
        \boxed{5 \text{ km}} <> 5 \text{ m}
        \boxed{1\frac{1}{2}} <> 11/2
        \boxed{(1,2]} <> (1,2)
        \boxed{(2,1)} <> (1,2)
        \boxed{(1,250)} <> 1250
        \boxed{x=5} <> y=5
        \boxed{101_3} <> 101_2
        \boxed{2x = 10} <> x = 5
        \boxed{0 = 0} <> y = 2x + 1
        \boxed{4 +- 2i} <> 4 - 2i
        \boxed{5 + -3} <> 2
        \boxed{4x - 2y + 1 = 0} <> y = 2x + 1
        \boxed{5 \text{ millimeters}} <> 5 \text{ meters}
        It is 5 millimeters long. <> 5 \text{ meters}
        \boxed{5 \text{ miles}} <> 5 m
        \boxed{5 \text{ minutes}} <> 5 mi
        \boxed{5 \text{ square feet}} <> 5 \text{ square meters}
        \boxed{5 \text{ cm}^3} <> 5 \text{ cm}^2
        \boxed{5 \text{ km/s}} <> 5 \text{ km/h}
        \boxed{5 \text{ cents}} <> \$5
        \boxed{€5} <> £5
        \boxed{x \ge 2} <> x > 2
        \boxed{y > 2} <> x > 2
        \boxed{2 > x} <> x > 2
        \boxed{\binom{5}{2}} <> 10
        \boxed{0.\overline{3}} <> 0.3
        \boxed{\log_3 2} <> \log_2 3
        \boxed{\sin^{-1} x} <> \frac{1}{\sin x}
        \boxed{5 \text{ cups per day}} <> 5 \text{ pints per day}
        \boxed{5 \text{ light years}} <> 5 \text{ years}
        \boxed{30^\circ\text{C}} <> 30^\circ\text{F}
        The area is 12 square feet. <> 12 \text{ square meters}
        The answer is 60 miles per day <> 60 \text{ mph}
        \boxed{5 \text{ hours}} <> \$5
        \boxed{x < 2 \text{ and } x > 5} <> (-\infty, 2) \cup (5, \infty)
        \boxed{a < 1, b > 2} <> (-\infty, 1) \cup (2, \infty)
        \boxed{seat} <> east
        \boxed{no} <> on
        \boxed{} <>
        <>";
    check(cases, false);
}

#[test]
fn a_fraction_equals_its_multiples_and_no_neighbour() {
    let stream = Seed::new(1);
    for case in 0..500 {
        let [top, bottom, factor] = [0, 1, 2].map(|at| 1 + (stream.branch(case).uniform(at) * 1e9) as u64);
        let written = |top: u64| format!("so it is $\\frac{{{top}}}{{{}}}$.", bottom * factor);
        let answer = format!("{top}/{bottom}");
        assert!(
            is_right(&written(top * factor), &answer) && !is_right(&written(top * factor + 1), &answer),
            "{answer}"
        );
    }
}

/// `MATH_FUZZ_CASES` makes a longer run of it.
#[test]
fn any_jumble_gets_a_verdict() {
    let pieces = r"\boxed{ \frac \sqrt \sin \pm \cup \text{ \{ \} \\ { } { } ( ) ( ) [ ] ^ ^ _ + - * / = , . $ % 0 1 2 99 1e9 x y i é π ∞ 是 #### and million";
    let pieces: Vec<&str> = pieces.split(' ').chain([" ", "\n", "Final answer:"]).collect();
    let jumble = |stream: Seed| -> String {
        let length = 1 + (stream.uniform(0).powi(4) * 200.0) as u64;
        (1..=length).map(|at| pieces[(stream.uniform(at) * pieces.len() as f64) as usize]).collect()
    };
    let cases = std::env::var("MATH_FUZZ_CASES").map_or(20_000, |count| count.parse().unwrap());
    let verdicts = (0..cases).map(|case| {
        let [given, answer] = [0, 1].map(|side| jumble(Seed::new(side).branch(case)));
        is_right(&given, &answer) | is_right(&format!("\\boxed{{{given}}}"), "31415926")
    });
    assert!(verdicts.filter(|right| *right).count() < cases as usize / 100);
    for bomb in [
        "(".repeat(400),
        "\\sin".repeat(120) + " x",
        "(a+b+c+d)^99".into(),
        "((99^99)^99)^99".into(),
        "\\boxed{".repeat(1 << 17),
    ] {
        assert!(!is_right(&format!("\\boxed{{{bomb}}}"), "1"));
    }
}
