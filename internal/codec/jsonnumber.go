package codec

import (
	"bytes"
	"math/big"
	"math/bits"
	"reflect"
	"strconv"
)

// JSON reads a number into an `any` as a float64. This file finds the numbers which that changes.

// floatDigits is how many decimal digits a float64 always keeps.
const floatDigits = 15

func rounded() error {
	return &loss{reason: "would not be the same in a float64, which is how an `any` reads a number"}
}

// isLongNumber reports whether t has values that a float64 cannot hold.
func isLongNumber(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Int, reflect.Int64, reflect.Uint, reflect.Uint64, reflect.Uintptr:
		return true
	}
	return t == jsonNumberType
}

// fitsFloat reports whether a float64 holds n exactly.
func fitsFloat[N int64 | uint64](n N) bool {
	const significantBits = 53
	size := uint64(max(n, 0)) - uint64(min(n, 0)) // the absolute value, also of the least int64
	return bits.Len64(size)-bits.TrailingZeros64(size) <= significantBits
}

// hasNumber reports whether the JSON in data has a number that matches.
// It skips the short numbers without an exponent, which a float64 always keeps.
func hasNumber(data []byte, matches func(number []byte) bool) bool {
	inString := false
	for i := 0; i < len(data); i++ {
		switch c := data[i]; {
		case c == '\\':
			i++
		case c == '"':
			inString = !inString
		case !inString && '0' <= c && c <= '9':
			length := len(data[i:]) - len(bytes.TrimLeft(data[i:], "0123456789.eE+-"))
			number := data[i : i+length]
			if (length > floatDigits || bytes.ContainsAny(number, "eE")) && matches(number) {
				return true
			}
			i += length - 1
		}
	}
	return false
}

// floatsKeep reports whether an `any` reads each number in data as it is.
func floatsKeep(data []byte) bool {
	return !hasNumber(data, func(number []byte) bool { return isInexactInteger(number) || isRounded(number) })
}

// isRounded reports whether number is neither the value of a float64 nor the way that JSON writes one.
func isRounded(number []byte) bool {
	text := string(number)
	f, err := strconv.ParseFloat(text, 64)
	if err != nil {
		return true
	}
	shortest := strconv.FormatFloat(f, 'f', -1, 64)
	return text != shortest && !sameNumber(text, shortest) && !isFloatWrittenAs(text, shortest)
}

// isInexactInteger is stricter than isRounded, for a number that is known not to come from a float64.
// JSON writes the float64 2^60 as 1152921504606847000, but the integer with those digits is 24 more.
func isInexactInteger(number []byte) bool {
	n, isInteger := new(big.Int).SetString(string(number), 10)
	if !isInteger {
		return false
	}
	_, accuracy := n.Float64()
	return accuracy != big.Exact
}

// sameNumber compares two decimal numbers exactly: 1.50 is 1.5, and 9007199254740993 is not 9007199254740992.
func sameNumber(a, b string) bool {
	x, xOK := new(big.Rat).SetString(a)
	y, yOK := new(big.Rat).SetString(b)
	return xOK && yOK && x.Cmp(y) == 0
}

// isFloatWrittenAs reports whether a is exactly the value of a float64 that JSON writes as b.
func isFloatWrittenAs(a, b string) bool {
	x, ok := new(big.Rat).SetString(a)
	if !ok {
		return false
	}
	f, exact := x.Float64()
	return exact && sameNumber(strconv.FormatFloat(f, 'g', -1, 64), b)
}
