package mq

// A window limits the size of batches while bad messages come close together. Without it, each
// one in a line would cost the claims of a full batch, or a search through one.
//
// After a setback the next batch is twice as large as what got through: 9 good messages and a
// bad one are followed by a batch of 18, not 500. So claims stay within a few for each message.
type window struct {
	size int // 0 for no limit

	// wary counts down the messages that must get through before another setback is taken for chance.
	wary int
}

// progress is what a batch that has been tried tells a window.
type progress struct {
	passed  int
	setback bool // followers were claimed in vain, or the batch was one bad message
}

func progressOf[M any](batch []*message[M]) progress {
	first := batch[0]
	p := progress{setback: len(batch) == 1 && first.broken == nil && isPermanent(first.outcome.failure)}
	for _, m := range batch {
		if m.outcome.done || m.outcome.rolledBack {
			p.passed++
		}
		p.setback = p.setback || m.outcome.heldBack
	}
	return p
}

func (w *window) adjust(p progress, maxBatch int) {
	w.wary = max(w.wary-p.passed, 0)
	switch {
	case p.setback && w.wary > 0:
		w.size = max(2*p.passed, 1)
	case w.size > 0:
		w.size = max(2*p.passed, w.size)
	}
	if p.setback {
		w.wary = maxBatch
	}
}
