package recent

import (
	"fmt"
	"testing"
	"time"

	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/record"
)

func TestValuesInPiecesCountAgainstTheLimit(t *testing.T) {
	const limit, size = 100_000, 10_000
	l := NewLog(limit)
	step := record.Step{Tag: record.Result, Name: "step", Result: make([]byte, size)}
	for i := range 100 {
		trip := Trip{Server: 1, Sent: time.Now(), Answered: time.Now()}
		l.WrotePieces(trip, fmt.Sprint(i), patch.Pieces{record.Journal{}.Head(), step.Encode()}, time.Hour, true)
	}
	if kept, want := len(l.Restoration(2, nil).list()), limit/size-1; kept != want {
		t.Errorf("the log has kept %d writes, and has room for %d", kept, want)
	}
}
