package shoppb

import "strconv"

// Cents is a customtype, which goes over the wire as decimal digits.
type Cents struct{ amount int }

// NewCents returns that many cents.
func NewCents(amount int) Cents { return Cents{amount} }

// Marshal returns the digits.
func (c Cents) Marshal() ([]byte, error) { return []byte(strconv.Itoa(c.amount)), nil }

// MarshalTo writes the digits.
func (c Cents) MarshalTo(data []byte) (int, error) { return copy(data, strconv.Itoa(c.amount)), nil }

// Size counts the digits.
func (c Cents) Size() int { return len(strconv.Itoa(c.amount)) }

// Unmarshal reads the digits.
func (c *Cents) Unmarshal(data []byte) (err error) {
	c.amount, err = strconv.Atoi(string(data))
	return err
}
