package main

import (
	"strings"
	"testing"

	"github.com/dedup/dedup/internal/testserver"
)

func TestBillsEachOrderOnce(t *testing.T) {
	var out strings.Builder
	err := run(t.Context(), testserver.StartNATS(t).Addr, "memory://", &out)
	if want := "120 messages, 10 failed attempts, 100 orders billed\n"; err != nil || out.String() != want {
		t.Errorf("printed %q, %v", &out, err)
	}
}
