package faults

import (
	"crypto/sha3"
	"encoding/hex"
	"fmt"
	"testing"
)

// A stepValue is the result of a step. One in three is so large that the stores which
// take patches get the later writes of its record as patches. Its padding shows a wrong one.
type stepValue struct {
	ID      int64
	Padding string
}

func stepValueOf(id int64) stepValue {
	if id%3 != 1 {
		return stepValue{ID: id}
	}
	const leastPatched = 4 << 10 // by the SQL stores
	padding := sha3.SumSHAKE128(fmt.Append(nil, id), leastPatched/2+int(id%100))
	return stepValue{id, hex.EncodeToString(padding)}
}

// checkedID fails the test unless v is as its step has returned it.
func (v stepValue) checkedID(t *testing.T) int64 {
	if v != stepValueOf(v.ID) {
		t.Errorf("the result %d of a step has come back with another padding", v.ID)
	}
	return v.ID
}
