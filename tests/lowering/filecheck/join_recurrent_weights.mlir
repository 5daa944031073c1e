// CHECK-LABEL: @both_directions
// CHECK: %[[INPUT:.*]] = torch.operator "anychip.weight"() {key = "w.rows"
// CHECK: %[[HIDDEN:.*]] = torch.operator "anychip.weight"() {key = "forward+1"
// CHECK: %[[GATES:.*]] = torch.operator "anychip.linear"(%arg0, %[[INPUT]],
// CHECK: torch.operator "anychip.recurrence"(%[[GATES]], %[[HIDDEN]],
!half = !torch.vtensor<[4,4],f32>
!both = !torch.vtensor<[8,4],f32>
!stacked = !torch.vtensor<[2,4,4],f32>
!x = !torch.vtensor<[5,1,4],f32>
!y = !torch.vtensor<[5,1,8],f32>
!state = !torch.vtensor<[2,1,4],f32>
func.func @both_directions(%x: !x, %state: !state) -> !y {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %zero = torch.constant.int 0
  %four = torch.constant.int 4
  %eight = torch.constant.int 8
  %cell = torch.constant.str "tanh"
  %order = torch.constant.str "pytorch"
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !stacked
  %shape = torch.prim.ListConstruct %eight, %four : (!torch.int, !torch.int) -> !torch.list<int>
  %input = torch.aten.view %w, %shape : !stacked, !torch.list<int> -> !both
  %forward = torch.operator "anychip.weight"() {key = "forward"} : () -> !half
  %backward = torch.operator "anychip.weight"() {key = "backward"} : () -> !half
  %list = torch.prim.ListConstruct %forward, %backward : (!half, !half) -> !torch.list<vtensor>
  %hidden = torch.aten.cat %list, %zero : !torch.list<vtensor>, !torch.int -> !both
  %gates = torch.operator "anychip.linear"(%x, %input, %none, %none) : (!x, !both, !torch.none, !torch.none) -> !y
  %y:2 = torch.operator "anychip.recurrence"(%gates, %hidden, %none, %state, %none, %none, %cell, %order, %false, %false)
      : (!y, !both, !torch.none, !state, !torch.none, !torch.none, !torch.str, !torch.str, !torch.bool, !torch.bool)
      -> (!y, !state)
  return %y#0 : !y
}

// -----
// CHECK-LABEL: @another_reader
// CHECK: torch.aten.cat
!half = !torch.vtensor<[4,4],f32>
!both = !torch.vtensor<[8,4],f32>
func.func @another_reader() -> !both {
  %zero = torch.constant.int 0
  %first = torch.operator "anychip.weight"() {key = "first"} : () -> !half
  %second = torch.operator "anychip.weight"() {key = "second"} : () -> !half
  %list = torch.prim.ListConstruct %first, %second : (!half, !half) -> !torch.list<vtensor>
  %both = torch.aten.cat %list, %zero : !torch.list<vtensor>, !torch.int -> !both
  return %both : !both
}
