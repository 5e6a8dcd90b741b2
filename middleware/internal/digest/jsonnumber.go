package digest

import "strconv"

// endOfNumber returns the position after the number that begins at start, or else malformed.
func endOfNumber(text []byte, start int) int {
	at := start
	if text[at] == '-' {
		at++
	}
	if byteAt(text, at) == '0' {
		at++
	} else {
		at = endOfDigits(text, at)
	}
	if byteAt(text, at) == '.' {
		at = endOfDigits(text, at+1)
	}
	if isExponentMark(byteAt(text, at)) {
		at++
		if sign := byteAt(text, at); sign == '+' || sign == '-' {
			at++
		}
		at = endOfDigits(text, at)
	}
	return at
}

// endOfDigits returns malformed unless there is at least one digit.
func endOfDigits(text []byte, start int) int {
	end := start
	for isDigit(byteAt(text, end)) {
		end++
	}
	if end == start {
		return malformed
	}
	return end
}

// byteAt returns 0 outside of text, and so also at malformed.
func byteAt(text []byte, at int) byte {
	if uint(at) >= uint(len(text)) {
		return 0
	}
	return text[at]
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func isExponentMark(c byte) bool { return c == 'e' || c == 'E' }

// appendNumber is exact, where a float64 would confuse two ids of 19 digits.
// It gives 12.50, 12.5 and 1.25e1 as "125e-1". The number must be valid.
func appendNumber(data, number []byte) []byte {
	start := len(data)
	var exponent int64
	isFraction, isZero := false, true // so far
	for i, c := range number {
		if isExponentMark(c) {
			written, err := strconv.ParseInt(string(number[i+1:]), 10, 32)
			if err != nil {
				return append(data[:start], number...) // with so large an exponent, the number counts byte for byte
			}
			exponent += written
			break
		}
		if isFraction {
			exponent--
		}
		switch {
		case c == '.':
			isFraction = true
		case c == '-':
			data = append(data, c)
		case c != '0' || !isZero:
			data = append(data, c)
			isZero = false
		}
	}
	if isZero {
		return append(data[:start], '0')
	}
	for data[len(data)-1] == '0' {
		data = data[:len(data)-1]
		exponent++
	}
	return appendExponent(data, exponent)
}

func appendExponent(data []byte, exponent int64) []byte {
	data = append(data, 'e')
	if exponent < 0 {
		data = append(data, '-')
		exponent = -exponent
	}
	if exponent < 10 { // as nearly all are, for which strconv would cost as much as the rest of the number
		return append(data, '0'+byte(exponent))
	}
	return strconv.AppendInt(data, exponent, 10)
}
