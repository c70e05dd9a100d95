package fcp

import (
	"github.com/hdtx/hdtx/internal/fabric"
	"github.com/hdtx/hdtx/internal/placement"
)

// Attachment is one worker's way into the cluster for one epoch.
type Attachment struct {
	Config   *placement.Config
	Endpoint fabric.Endpoint
	// Links has an element for each of Config.Nodes; that of a node that is down or unused is zero.
	Links []Link
	// Session is random and not zero. It names this attachment's log entries.
	Session uint64
	// Protocol is Standard if nil.
	Protocol Protocol
}

// Link is a worker's connection to one memory node.
type Link struct {
	Conn fabric.Conn
	// Chains, if not nil, is a second connection, whose Sends start release chains.
	Chains fabric.Conn
	// Ring is the log that the node granted.
	Ring int
	// Sync is set if the node must be asked to make writes durable.
	Sync bool
}

// Verdict is what recovery decided about a log entry.
type Verdict uint8

const (
	// Unknown means that the entry has no verdict, or that it is no longer on record.
	Unknown Verdict = iota
	// Committed entries took effect.
	Committed
	// Aborted entries never take effect.
	Aborted
)

// Verdicts looks up an entry of an epoch that has been recovered.
type Verdicts func(epoch, session uint64, sequence uint32, participants uint64) Verdict
