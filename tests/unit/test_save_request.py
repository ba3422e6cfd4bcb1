from reprieve import Notice
from reprieve.runtime.save_request import PendingSaves, SaveRequest, merge

SNAPSHOT, CHECKPOINT = SaveRequest("snapshot 1", snapshot=True), SaveRequest("timer 1")


def notice_for(request):
    return Notice(request.reason, stop=False)


def pending(*requests):
    saves = PendingSaves()
    for request in requests:
        saves.add(request, notice_for(request))
    return saves


def test_a_checkpoint_beats_a_snapshot_and_keeps_the_strictest_demand():
    asked = SaveRequest("save=True", must_not_retry=True)
    assert merge(SNAPSHOT, None, CHECKPOINT, asked) == SaveRequest("timer 1", must_not_retry=True)
    assert merge(None) is None


def test_a_checkpoint_is_made_even_if_the_agreement_kept_only_the_snapshots_notice():
    assert pending(SNAPSHOT, CHECKPOINT).take(notice_for(SNAPSHOT)) == CHECKPOINT


def test_a_snapshot_is_taken_only_for_its_own_notice():
    later = SaveRequest("snapshot 2", snapshot=True)
    saves = pending(SNAPSHOT, later)
    assert saves.take(Notice("SAVE file 1", stop=False)) is None
    assert [saves.take(notice_for(each)) for each in (SNAPSHOT, later)] == [SNAPSHOT, later]
