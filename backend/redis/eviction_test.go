package redis

import (
	"strings"
	"testing"
)

// The names are part of the stored format.
func TestEachIndexHashesToItsSlot(t *testing.T) {
	if got := slotOf("123456789"); got != 0x31C3 { // the check value of CRC-16/XMODEM
		t.Errorf("slotOf = %#x", got)
	}
	for slot := range slots {
		_, tag, _ := strings.Cut(strings.TrimSuffix(indexName("dedup:", slot), "}"), "{")
		if slotOf(tag) != slot {
			t.Fatalf("the index of slot %d has the tag %s", slot, tag)
		}
	}
	if first, other := indexName("dedup:", 0), indexName("dedup:", 9842); first != "dedup:expiries{3560}" || other != "dedup:expiries{1}" {
		t.Errorf("the indexes are %s and %s", first, other)
	}
}
