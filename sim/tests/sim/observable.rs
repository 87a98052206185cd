//! Pauli strings and the text forms of Hamiltonians.

use allhands_sim::observable::{Hamiltonian, Pauli, PauliString};
use rand::prelude::*;

#[test]
fn pauli_strings_ignore_case_spacing_and_order() {
    for text in ["X0 Z3 Y15", " y15\tx0  z3 ", "X0Z3Y15", "X 0, Z 3, I7, Y 15", "X0*Z3*Y15", "X(0) @ Z(3) @ Y(15)"] {
        let string: PauliString = text.parse().unwrap();
        assert_eq!(string.factors(), [(0, Pauli::X), (3, Pauli::Z), (15, Pauli::Y)]);
        assert_eq!(string.to_string(), "X0 Z3 Y15");
    }
    for text in ["", "I", "i4"] {
        assert_eq!(text.parse::<PauliString>().unwrap().to_string(), "I");
    }
}

#[test]
fn bad_pauli_strings_name_the_cause() {
    let cases =
        [("X1 z1", "qubit 1 appears twice"), ("X0 Q1", "`Q1`"), ("XZ", "`XZ`"), ("X-1", "`X-1`"), ("é0", "`é0`")];
    for (text, message) in cases.into_iter().chain([("X18446744073709551616", "`X18446744073709551616`")]) {
        assert!(text.parse::<PauliString>().unwrap_err().to_string().contains(message), "{text}");
    }
}

#[test]
fn every_form_gives_the_same_hamiltonian() {
    let terms = [(-1.5, ""), (0.25, "X0 Z2"), (-1e-5, "Y1")];
    let expected = Hamiltonian::new(terms.map(|(coefficient, string)| (coefficient, string.parse().unwrap())));
    let forms = [
        "-1.5 [] +\n0.25 [X0 Z2] +\n-1e-05 [Y1]",
        "QubitOperator:\n(-1.5+0j) [] +\n(0.25-0j) [X0 Z2] +\n(-1e-05+1e-19j) [Y1]\n",
        "- 1.5 I + 0.25 * x0 z2 - 1E-5 Y1",
        "[('III', (-1.5+0j)), ('ZIX', (0.25+0j)), ('IYI', np.complex128(-1e-05+0j))]",
        "SparsePauliOp(['III', 'ZIX', 'IYI'],\n   coeffs=[-1.5e+00+0.j,  0.25 +0.j, -1.0e-05+0.j])",
        "[[\"III\", -1.5], [\"ZIX\", 0.25], [\"IYI\", -1e-5]]",
        "{\"III\": -1.5, \"ZIX\": 0.25, \"IYI\": -0.00001}",
        "{\"coeffs\": [-1.5, 0.25, -1e-5], \"paulis\": [\"III\", \"ZIX\", \"IYI\"]}",
        "[{\"label\": \"III\", \"coeff\": -1.5}, {\"label\": \"ZIX\", \"coeff\": 0.25}, {\"label\": \"IYI\", \"coeff\": -1e-5}]",
        "\u{feff}# H2\r\nPauli;Coefficient\r\n\r\nIII;-1.5\r\nzix;.25\r\n-IYI;1e-5\r\n",
        "(−1.5) [I0]\n+ (0.25) [X0 Z2] -\n(1e-5) [Y1]",
        "(\n    -1.5 * I([0, 1, 2])\n  + 0.25 * (X(0) @ Z(2))\n  + -1e-05 * Y(1)\n)",
        ",pauli,coeff\n0,III,(-1.5+0j)\n1,ZIX,(0.25+0j)\n2,IYI,(-1e-05+0j)\n",
        "Weight;Term;Remarks\r\n-1.5;I;offset, 2 of them\r\n0.25;X0 Z2\r\n\r\n-1e-5;Y1;\"tiny; see XX\"",
        "['III', 'ZIX', '-IYI']\n[-1.5  0.25  1.e-05]",
        "III,ZIX,IYI\n-1.5,0.25,-1e-5",
        "sep=;\r\nXXZ chain; 3 sites\r\n;\r\nPauli string;Coefficient\r\nIII;-1,5\r\nZIX;0,25\r\nIYI;-1,0E-05\r\n",
        "ZZZ\nZ2 symmetry, run 4\npauli,coeff\nIII,-1.5 # offset, in Ha\n#XXX,1\nZIX,0.25\npauli,coeff\nIYI,-1e-5",
        "\"H2, at 0.735 A\",\nIII,-1.5\nZIX,0.25\nIYI,-1e-5",
        "sep=;\n-1,5;I\n0,250;X0 Z2\n-0,00001;Y1",
        "notes,coeff,index,term\nXX 1,-1.5,0,III\n,0.25,1,ZIX\n2,-1e-5,2,IYI",
        "III\t-1,5\rZIX\t0,25\rIYI\t-1e-5",
        "pauli,coeff,notes\nIII,\"-1,5\",\"see #3\nand XX\"\nZIX,\"0,25\",one, two\nIYI,-1e-5,7",
        "# coefficient, term\n-1.5 [] + 0.25 [X0 Z2] +\n-1e-05\t[Y1]",
        "[\n\"III\", -1.5,\n\"ZIX\", 0.25,\n\"IYI\", -1e-5\n]",
        "-1.5 III\n+0.25\tZIX\n-1e-5,IYI",
    ];
    for text in forms {
        assert_eq!(text.parse::<Hamiltonian>().unwrap(), expected, "{text}");
    }
}

#[test]
fn a_written_sum_may_leave_out_a_coefficient_of_one() {
    for (text, expected) in [
        ("Z(0) + Z(1)", "1 Z0 + 1 Z1"),
        ("Z[0] Z[1] + X[0]", "1 Z0 Z1 + 1 X0"),
        ("Z0 Z1", "1 Z0 Z1"),
        ("-X0 + 0.5 Z1 - (Y0 Y1) + I()", "-1 X0 + 0.5 Z1 - 1 Y0 Y1 + 1 I"),
        ("X0 + Z1 * 2 - Y2", "1 X0 + 2 Z1 - 1 Y2"),
    ] {
        assert_eq!(text.parse::<Hamiltonian>().unwrap(), expected.parse().unwrap(), "{text}");
    }
}

#[test]
fn bad_hamiltonians_name_the_line() {
    let cases = [
        ("1 [X0] +\n(0.5+0.1j) [Y1]", "line 2: the coefficient 0.5+0.1i of Y1 is not real"),
        ("1 [X0] +\n0.5j [Y1]", "line 2: the coefficient 0+0.5i of Y1 is not real"),
        ("1 [X0] +\n1 [Y1 Z1]", "line 2: qubit 1 appears twice"),
        ("1 [X0] +\n1 [Y1] +", "line 2: no term follows this sign"),
        ("[('XX', 1),\n('ZZ', 2", "line 2: this bracket is never closed"),
        ("XX 1\nZZZ 2", "line 2: the label `ZZZ` differs in length"),
        ("XX 1\nZZ\nYY 2", "line 2: a Pauli string here has no coefficient"),
        ("XX 1\nZZ;0,5", "line 2: a number here has no Pauli string; write decimals with a point"),
        ("1 XX\n0,5 ZZ", "line 2: a number here has no Pauli string; write decimals with a point"),
        ("- XX: 1\n- ZZ: 2", "line 1: this `-` may not be a sign"),
        ("XX,1-\nZZ,2", "line 1: this `-` may not be a sign"),
        ("pauli,weight\n-,-\nZZ,2", "line 2: this `-` may not be a sign"),
        ("XX,1\nZZ,(0.5)", "line 2: a number in brackets may mean a negative one"),
        ("XX 1\nZZ nan", "line 2: `nan` is neither"),
        ("XX 1\nZZ 1e999", "line 2: `1e999` is not a finite number"),
        ("FermionOperator:\n1 [0^ 1]", "line 1: `FermionOperator` is neither"),
        ("SparsePauliOp(['XX', ...], coeffs=[1, ...])", "line 1: `...` shows"),
        ("-(0.5 X0 + 0.3 Z1)", "line 1: this bracket holds a sum"),
        ("2 * (X0 -0.3 Z1)", "line 1: this bracket holds a sum"),
        ("Y0 +\n(X0 + Z1) * 2", "line 2: this bracket holds a sum"),
        ("2 * 3 * XX + ZZ", "line 1: a number here has no Pauli string"),
        ("(0.5+0i) XX", "line 1: a number here has no Pauli string"),
        ("Z0,\nZ1,-0.3", "line 1: a Pauli string here has no coefficient"),
        (",pauli,coeff\n0,XX,1\n1,ZZ,0,5", "line 3: a number here has no Pauli string; write decimals with a point"),
        ("pauli,coeff,imag\nXX,1,2", "line 1: the column `imag` might change"),
        ("pauli,coeff,\nXX,0.5,2", "line 2: a number here has no Pauli string"),
        ("pauli,coeff,notes\nXX,0,5", "line 2: `0,5` may be one number or two cells"),
        ("pauli;coeff\nXX;1,500", "line 2: the comma in `1,500` may mark decimals or thousands"),
        ("Title\r\n\r\npauli;coeff\r\nX0;\r\n;0,5", "line 4: a Pauli string here has no coefficient"),
        ("Title\nXX;0,5\n\nZZZ;1", "line 4: the label `ZZZ` differs in length"),
        ("coeff,pauli\n1,XX\n#REF!,ZZ", "line 3: a spreadsheet's formula failed"),
        (",pauli\n0,XX\n1,ZZ", "line 1: this header has no column of coefficients"),
        ("Title\nIndex;Term\n1;XX", "line 2: this header has no column of coefficients"),
        ("pauli,coeff,notes\nXX,1,\"open\nZZ,2,", "line 2: a quote that opens here"),
        ("XY 4\npauli,coeff\nZZ,1", "line 1: this may be a term or a title"),
        ("0.5 [X0] +\npauli,coeff\nZZ,1", "line 1: this may be a term or a title"),
        ("XX,0.5,first\npauli,coeff,notes\nZZ,1,", "line 1: this may be a term or a title"),
        ("XY,4\npauli,coeff\nZZ,1", "line 2: this header is below a term"),
        ("XQ,0.5\nZZ,1", "line 1: `XQ` is neither"),
        ("XX0.5\nZZ,1", "line 1: `XX0.5` is neither"),
        ("notes,pauli,coeff\n% of x,IZ,0.5\nb,ZI,-1.5", "line 2: this may be a term or a comment"),
        ("IZ;0,5;field\npauli,coeff\nZI,-1.5", "line 1: this may be a term or a title"),
        ("XX,half\nZZ,1", "line 1: `half` is neither"),
        ("0.5 XX + 1 - ZZ", "line 1: a sign parts this string from its number"),
        ("0.5 + X0", "line 1: a number here has no Pauli string"),
        ("", "line 1: there is no Pauli string"),
    ];
    for (text, message) in cases {
        let error = text.parse::<Hamiltonian>().unwrap_err().to_string();
        assert!(error.starts_with(message), "{text}: {error}");
    }
}

#[test]
fn any_jumble_of_pieces_gives_terms_or_a_line() {
    let pieces: Vec<_> =
        "X0|Z(1)|I()|XY|0.5|-2|1j| + |-|*|(|)|[|]|,|;|\n|'|#|é|−|pauli|coeff|notes| ".split('|').collect();
    let (mut rng, mut accepted) = (StdRng::seed_from_u64(1), 0);
    for _ in 0..20_000 {
        let text: String = (0..rng.random_range(1..10)).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
        match text.parse::<Hamiltonian>() {
            Ok(sum) => accepted += usize::from(!sum.terms().is_empty()),
            Err(error) => assert!(error.to_string().starts_with("line "), "{text}: {error}"),
        }
    }
    assert!(accepted > 200, "{accepted}");
}

#[test]
fn an_error_in_a_file_names_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "XX").unwrap();
    let expected = format!("{}: line 1: a Pauli string here has no coefficient", file.path().display());
    assert_eq!(Hamiltonian::from_file(&file).unwrap_err().to_string(), expected);
}
