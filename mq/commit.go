package mq

// A commitPoint finds how far a log may be committed: up to its first message that is not finished.
//
// With OrderBy, messages finish in any order. If 0, 2 and 3 have finished, the point is after 0, since a
// commit after 3 would lose message 1 in a crash. Once 1 finishes, the point jumps to after 3.
//
// Only the goroutine that settles uses it, so it needs no lock.
type commitPoint[M any] struct {
	next   int64                   // the index of the first message that is not finished
	beyond map[int64]Settlement[M] // the finished messages behind that one, by index
}

// advance takes in verdicts. It returns how many messages the point has passed, and the last of them.
func (p *commitPoint[M]) advance(verdicts []Settlement[M]) (last Settlement[M], passed int) {
	before := p.next
	for _, verdict := range verdicts {
		if verdict.Action == Redeliver {
			continue // A log delivers a message again only if no commit passes it.
		}
		if verdict.Index != p.next {
			p.beyond[verdict.Index] = verdict
			continue
		}
		for isFinished := true; isFinished; verdict, isFinished = p.beyond[p.next] {
			last = verdict
			delete(p.beyond, p.next)
			p.next++
		}
	}
	return last, int(p.next - before)
}

// commit moves a log's commit as far as the verdicts allow, and returns how many messages that has passed.
func (s *Stream[M]) commit(verdicts []Settlement[M]) (passed int) {
	last, passed := s.commitPoint.advance(verdicts)
	if passed == 0 {
		return 0
	}
	if err := s.broker.Commit(last); err != nil {
		s.consumer.config.Logger.WarnContext(s.running, "dedup: a commit failed, so its messages will come again unless a later one succeeds",
			"error", err)
	}
	return passed
}
