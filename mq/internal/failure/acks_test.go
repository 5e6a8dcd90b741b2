package failure

import (
	"slices"
	"testing"
)

func TestOnlyTheFirstAnswerToAWatchCounts(t *testing.T) {
	ctx, soFar := WatchAcks(t.Context())
	ShowAcks(ctx, func() []int { return []int{1} })
	ShowAcks(ctx, func() []int { return []int{2} })
	if got := soFar(); !slices.Equal(got, []int{1}) {
		t.Errorf("the acks are %v", got)
	}
}
